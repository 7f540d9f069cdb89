"""Graphs for OpenVINO's CPU device."""
