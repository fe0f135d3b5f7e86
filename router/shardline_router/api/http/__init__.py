"""What the HTTP APIs share: the listener, the routes, reading a body, and sending an answer."""
