"""From a step to its tokens. `loading` builds a runner, and `runner` is where a step starts."""
