"""From the options to a checked model, data, region, oracle and criteria. Nothing is written."""
