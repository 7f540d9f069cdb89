"""The steps of a job, in order: capture, simplify, choose precision, lower, save, validate."""
