"""Gluon building blocks for Hopper."""
