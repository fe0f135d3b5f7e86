"""Requests that are as costly as they can be made, each beside a bystander."""
