site_name: pyllama
strict: true
use_directory_urls: false  # so that the built site also works from a folder
exclude_docs: "*.py"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - mkdocs-click
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/reference/plain_types.py]
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/sources.md
      - guides/generation.md
      - guides/chat.md
      - guides/conversations.md
      - guides/constraints.md
      - guides/media.md
      - guides/adapters.md
      - guides/encoders.md
      - guides/speech.md
      - guides/command-line.md
      - guides/tables.md
      - guides/server.md
      - guides/backends.md
      - guides/memory.md
      - guides/applications.md
      - guides/testing.md
      - guides/watching.md
      - guides/langchain.md
      - guides/ray.md
      - guides/research.md
      - guides/core.md
      - guides/c-api.md
      - guides/examples.md
  - Reference:
      - reference/llm.md
      - reference/options.md
      - reference/settings.md
      - reference/results.md
      - reference/encoders.md
      - reference/speech.md
      - reference/models.md
      - reference/core.md
      - reference/samplers.md
      - reference/fronts.md
      - reference/testing.md
      - reference/errors.md
      - reference/commands.md
      - from-javascript.md
      - from-llama-cpp-python.md
      - Changelog: changelog.md
  - Figures and promises:
      - performance.md
      - reliability.md
      - platforms.md
      - architectures.md
      - stored-files.md
  - Internals:
      - design.md
      - kernels.md
      - building.md
      - moving-the-pin.md
