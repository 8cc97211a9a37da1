"""The twin against the conformance cases that the `onnx` package ships."""

from collections import Counter

from benchmarks.onnx_conformance import PASSED, REFUSED, WRONG, conformance_cases, run_case


def test_nearly_every_case_passes_and_the_others_name_their_operator():
    cases = conformance_cases()
    outcomes = [run_case(case) for case in cases]
    assert [outcome for outcome in outcomes if outcome.verdict == WRONG] == []
    assert len(cases) > 2000
    assert Counter(outcome.verdict for outcome in outcomes)[PASSED] >= 0.98 * len(cases)
    for case, outcome in zip(cases, outcomes, strict=True):
        if outcome.verdict == REFUSED:
            assert any(node.op_type in outcome.detail for node in case.model.graph.node)
