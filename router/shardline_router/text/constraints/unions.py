"""`oneOf`, for objects that a tag tells apart. Once the tag is required, it is just `anyOf`."""

from typing import Any

from shardline_router.text.constraints.document import Document, Json, as_dict, as_list, keywords

_DEEPEST = 8  # unions in unions


class Unions:
    def __init__(self, document: Document) -> None:
        self._document = document
        # A union may be inside one of its own options, and must then find the same ones again.
        self._tagged: dict[tuple[int, str], Json] = {}

    def exclusive(self, options: list[Any]) -> list[Json] | None:
        """The options, narrowed so that no value matches two. None if they have no tag."""
        first = self._objects(options[0])
        for key in as_dict(first[0].get("properties")) if first else ():
            tags = [self._tags(option, key) for option in options]
            if all(tags) and sum(map(len, tags)) == len(set().union(*tags)):
                return [self._requiring(option, key) for option in options]
        return None

    def _objects(self, node: Any, depth: int = 0) -> list[Json]:
        """Its own keywords, or those of all its options. None if it may be other than an object."""
        if (options := self._document.options(node)) and depth < _DEEPEST:
            found = [self._objects(option, depth + 1) for option in options]
            return [own for each in found for own in each] if all(found) else []
        own = keywords(self._document.resolve(node))
        return [own] if own.get("type") == "object" else []

    def _tags(self, node: Any, key: str) -> set[Any]:
        tags = set[Any]()
        for own in self._objects(node):
            values = self._document.values(as_dict(own.get("properties")).get(key))
            if not values or any(isinstance(value, dict | list) for value in values):
                return set()
            tags.update(values)
        return tags

    def _requiring(self, node: Any, key: str) -> Json:
        """pydantic does not require a tag that has a default, yet cannot choose without it."""
        node = self._document.resolve(node)
        if (id(node), key) not in self._tagged:
            own = keywords(node)
            if options := self._document.options(node):
                own = {next(iter(own)): [self._requiring(option, key) for option in options]}
            else:
                own["required"] = [*as_list(own.get("required")), key]
            self._tagged[id(node), key] = own
        return self._tagged[id(node), key]
