"""schemathesis makes requests from the server's own schema, valid and not."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from serving import VALID, Directed, running

from pyllama.server import create_app


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("mode", ["positive", "negative"])
def test_no_request_gets_a_500(mode, served_models):
    import schemathesis  # slow to import, and every worker collects this file
    from schemathesis.specs.openapi import checks

    conformance = [
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_schema_conformance,
    ]
    answered = set()

    def send(case):
        response = case.call_and_validate(
            checks=[schemathesis.checks.not_a_server_error, *conformance]
        )
        answered.update([case.path] * (response.status_code == 200))

    def fuzz(operation, mode):
        @settings(max_examples=60, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=schemathesis.GenerationMode(mode)))
        def check(case):
            send(case)
            # Among so many fields one is nearly always refused, which would shield the others.
            for name, value in case.body.items() if isinstance(case.body, dict) else ():
                send(
                    operation.Case(
                        body=VALID.get(case.path, {}) | {name: value}, media_type=case.media_type
                    )
                )

        check()

    with (
        Directed(served_models["llm"].model, n_ctx=48) as llm,
        running(create_app(**served_models | {"llm": llm})) as server,
    ):
        schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
        for operation in (result.ok() for result in schema.get_all_operations()):
            fuzz(operation, mode if operation.path in VALID else "positive")
    assert answered >= {*VALID, "/health", "/metrics", "/v1/models"}
