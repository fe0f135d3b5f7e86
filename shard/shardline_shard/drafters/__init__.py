"""Models that guess another's next tokens. runner/drafting.py runs them."""
