"""The functions behind the commands. Import them from `deepwitness`; these modules are internal."""
