"""The parts of the detection task: box formats, suppression, failures, metrics and drawing."""
