import os
import traceback

import pytest

from tests.fuzz.mutator import Mutator

SEED = os.environ.get("FUZZ_SEED", "0")
TIMES_AS_MANY = int(os.environ.get("FUZZ_TIMES", "10"))  # in the full run


@pytest.fixture(params=["quick", pytest.param("full", marks=pytest.mark.full)])
def fuzz(request):
    """Checks so many inputs, and fails with the shortest one for each place that raised."""

    def run(count, make, check):
        faults = {}
        for number in range(count * (TIMES_AS_MANY if request.param == "full" else 1)):
            given = make(Mutator(f"{SEED} {request.node.name} {number}"))
            try:
                check(given)
            except Exception as error:
                last = traceback.extract_tb(error.__traceback__)[-1]
                story = f"{given!r:.2000}\n{''.join(traceback.format_exception(error, limit=-3))}"
                faults.setdefault((type(error), last.filename, last.lineno), []).append(story)
        if faults:
            pytest.fail("\n".join(min(each, key=len) for each in faults.values()), pytrace=False)

    return run
