"""Channels-last group norm for the CPU."""
