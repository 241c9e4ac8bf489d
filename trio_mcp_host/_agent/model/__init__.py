"""Requests to the model: their failures, their cost, and keeping them within its window."""
