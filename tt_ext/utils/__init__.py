"""Logging, files, the hub and the device."""
