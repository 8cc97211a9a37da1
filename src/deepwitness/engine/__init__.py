"""The session that runs a job: its stages, the judge of every test, and the workers."""
