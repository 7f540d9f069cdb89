"""The samples that a model is calibrated, tuned and tested on."""
