"""What a client is asked to do, and the one tool that it has."""

from dataclasses import dataclass, field

from pydantic import BaseModel

MODEL, KEY = "scripted", "unused"
INSTRUCTIONS = "Be brief."
NAME, DESCRIPTION = "look_up", "Finds an agent."
SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["code", "days"],
}


class Sighting(BaseModel):
    code: str
    city: str


@dataclass
class Job:
    url: str
    api: str  # "chat", "responses" or "messages"
    stream: bool
    typed: bool  # whether the answer is to be a Sighting
    question: str
    result: str  # the tool's
    calls: list[dict] = field(default_factory=list)

    def tool(self):
        """Frameworks make its schema from its signature."""

        def look_up(code: str, days: int) -> str:
            """Finds an agent."""
            self.calls.append({"code": code, "days": days})
            return self.result

        return look_up

    def call(self, name, arguments):
        assert name == NAME, f"{name} is no tool"
        return self.tool()(**arguments)
