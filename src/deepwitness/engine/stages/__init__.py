"""The stages of a job. Each is a plain function of a `Session` that returns why it stopped."""
