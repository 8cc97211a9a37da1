"""The command `code translate`, which writes a small network as a Python function."""

from pathlib import Path

from deepwitness.core.errors import InputError
from deepwitness.options.code import CodeTranslateOptions
from deepwitness.options.declaration import command
from deepwitness.options.inputs import ModelOptions
from deepwitness.programs.results import TranslateResult
from deepwitness.reports import files
from deepwitness.reports.lines import Lines

TITLE = "A network that deepwitness has written out."


@command(CodeTranslateOptions)
def translate(options: CodeTranslateOptions) -> TranslateResult:
    """Write a small dense ReLU network as the function `network`, with a float for each input."""
    # These import PyTorch, which the other commands for code do not need.
    from deepwitness.models.views.graph_model import GraphModel
    from deepwitness.preparation.inputs import prepare_model
    from deepwitness.programs import translation

    file = Path(options.file)
    files.check_destination(file, files.TRANSLATION)
    model = prepare_model(ModelOptions.of(options))
    if not isinstance(model, GraphModel):
        raise InputError(
            "the model does not fit deepwitness's graph.\n"
            "Only dense layers and ReLUs can be written out."
        )
    source, neurons = translation.as_source(model.graph, TITLE)
    with files.replacing(file) as stream:
        stream.write(source.encode())
    Lines(options.verbose).line(
        "Written", f"{file}:{translation.FUNCTION}, with {neurons:,} neurons"
    )
    return TranslateResult(
        file=file, function=translation.FUNCTION, inputs=model.graph.nodes[0].size, neurons=neurons
    )
