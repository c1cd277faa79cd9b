// Upstream's parser of a reply, as data from which Python builds a grammar.
#include "peg.h"

namespace {

using Ids = std::vector<common_peg_parser_id>;

py::tuple node(const char *kind, const std::string &text = "", const Ids &children = {}, int least = 0, int most = 0) {
    return py::make_tuple(kind, text, children, least, most);
}

// There is no catch-all, so that a kind which upstream adds stops the build.
struct Describe {
    const common_peg_arena &arena;

    py::tuple operator()(const common_peg_epsilon_parser &) const { return node("sequence"); }
    py::tuple operator()(const common_peg_start_parser &) const { return node("sequence"); }
    py::tuple operator()(const common_peg_end_parser &) const { return node("sequence"); }
    py::tuple operator()(const common_peg_and_parser &) const { return node("sequence"); }
    py::tuple operator()(const common_peg_not_parser &) const { return node("sequence"); }
    py::tuple operator()(const common_peg_literal_parser &p) const { return node("text", p.literal); }
    py::tuple operator()(const common_peg_token_parser &p) const { return node("text", p.piece); }
    py::tuple operator()(const common_peg_token_not_parser &) const { return node("characters", ".", {}, 1, 1); }
    py::tuple operator()(const common_peg_any_parser &) const { return node("characters", ".", {}, 1, 1); }
    py::tuple operator()(const common_peg_space_parser &) const { return node("space"); }
    py::tuple operator()(const common_peg_string_parser &p) const { return node("quoted", {p.delimiter}); }
    py::tuple operator()(const common_peg_sequence_parser &p) const { return node("sequence", "", p.children); }
    py::tuple operator()(const common_peg_choice_parser &p) const { return node("choice", "", p.children); }
    py::tuple operator()(const common_peg_atomic_parser &p) const { return node("sequence", "", {p.child}); }
    py::tuple operator()(const common_peg_schema_parser &p) const { return node("schema", "", {p.child}); }
    py::tuple operator()(const common_peg_tag_parser &p) const { return node("tag", p.tag, {p.child}); }
    py::tuple operator()(const common_peg_ref_parser &p) const { return node("sequence", "", {arena.get_rule(p.name)}); }
    py::tuple operator()(const common_peg_gbnf_parser &p) const {
        return node("sequence", "", p.grammar.empty() ? Ids{} : Ids{p.child});
    }
    py::tuple operator()(const common_peg_repetition_parser &p) const {
        return node("repeat", "", {p.child}, p.min_count, p.max_count);
    }
    py::tuple operator()(const common_peg_chars_parser &p) const {
        return node("characters", p.pattern, {}, p.min_count, p.max_count);
    }
    py::tuple operator()(const common_peg_rule_parser &p) const {
        if (p.start != COMMON_PEG_INVALID_PARSER_ID) return node("trigger", p.name, {p.start, p.rest});
        return node(p.trigger ? "trigger" : "rule", p.name, {p.child});
    }
    // The children of "through" are its content, and then each delimiter with what follows it.
    py::tuple operator()(const common_peg_until_parser &p) const {
        Ids children = p.include ? Ids{p.content} : Ids{};
        for (const auto &branch : p.branches) {
            children.push_back(branch.delimiter);
            if (p.include) children.push_back(branch.rest == COMMON_PEG_INVALID_PARSER_ID ? arena.size() : branch.rest);
        }
        return node(p.include ? "through" : "until", "", children);
    }
};

}  // namespace

py::tuple peg_nodes(const common_peg_arena &arena) {
    py::list nodes;
    for (size_t id = 0; id < arena.size(); ++id) nodes.append(std::visit(Describe{arena}, arena.get(id)));
    nodes.append(node("sequence"));  // for a branch that nothing follows
    return py::make_tuple(arena.empty() ? 0 : arena.root(), nodes);
}
