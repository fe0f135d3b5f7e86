"""Every check and benchmark that needs a GPU: `make gpu-check`."""
