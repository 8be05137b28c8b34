"""Devices, threads and numeric precision."""
