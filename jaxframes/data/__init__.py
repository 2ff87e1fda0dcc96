"""Collects and stores what a pipe gives."""
