"""What the mock servers share."""

import threading


class InBackground:
    """Makes a `socketserver` server answer on a thread of its own, for the length of a block."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
