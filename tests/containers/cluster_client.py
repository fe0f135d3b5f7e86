"""Run inside a cluster: streams one answer from an address, and prints a line for each response."""

import json
import sys

from shardline import Client

if __name__ == "__main__":
    address, request = sys.argv[1:]
    with Client(address) as client:
        for response in client.generate(**json.loads(request)):
            print(response.SerializeToString().hex())
