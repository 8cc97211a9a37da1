from benchmarks.page import PAGE, edited_sections, section_names, with_section

EMPTY = "Method\n<!-- a -->\nold\n<!-- end -->\nMore\n<!-- b -->\nkept\n<!-- end -->\n"
PRINTED = ["Title\n", "| x   |  y |\n", "| 1 | 2 |\n", "\n", "\n", "A sentence.\n"]


def test_every_benchmark_has_its_section():
    scripts = (PAGE.parents[1] / "benchmarks").glob("[a-z]*.py")
    runnable = {script.stem for script in scripts if '"__main__"' in script.read_text("utf-8")}
    benchmarks = [name for name in runnable if not name.endswith("_side")]
    assert sorted(section_names(PAGE.read_text("utf-8"))) == sorted(benchmarks)


def test_every_section_is_as_its_benchmark_printed_it():
    edited = edited_sections(PAGE.read_text("utf-8"))
    assert not edited, f"Run: python -m benchmarks {' '.join(edited)}"


def test_only_the_named_section_is_written():
    written = with_section(EMPTY, "a", PRINTED)
    before, _, after = written.partition("<!-- end ")
    assert before == "Method\n<!-- a -->\nTitle\n\n| x | y |\n|---|---|\n| 1 | 2 |\n\nA sentence.\n"
    assert after.partition("\n")[2] == "More\n<!-- b -->\nkept\n<!-- end -->\n"


def test_an_edit_is_noticed_only_within_a_section():
    written = with_section(with_section(EMPTY, "a", PRINTED), "b", ["Other.\n"])
    assert edited_sections(EMPTY) == ["a", "b"]
    assert edited_sections(written.replace("Method", "Prose")) == []
    assert edited_sections(written.replace("| 1 |", "| 7 |")) == ["a"]
