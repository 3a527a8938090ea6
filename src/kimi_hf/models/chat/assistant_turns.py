"""Finds what the assistant wrote, for a chat template with no `{% generation %}` blocks."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

_QUESTION = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
_ANSWER = "A sample answer"


@dataclasses.dataclass(frozen=True)
class AssistantTurns:
    """Turns are found by their control ids, which is sound because no message's text yields one."""

    generation_prompt: list[int]
    opening: list[int]  # the shortest start of the generation prompt that opens no other turn
    end: int

    @classmethod
    def learn(cls, render: Callable[[list[Any], bool], str], tokenizer: Any) -> "AssistantTurns":
        """`render(messages, add_generation_prompt)` is the template."""

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        question, asked = encode(render(_QUESTION, False)), encode(render(_QUESTION, True))
        prompt = asked[_shared_length(question, asked) :]
        starts = (prompt[:length] for length in range(1, len(prompt) + 1))
        opening = next((s for s in starts if all(question[i : i + len(s)] != s for i in range(len(question)))), None)
        closing = render([*_QUESTION, {"role": "assistant", "content": _ANSWER}], False).partition(_ANSWER)[2]
        controls = tokenizer.added_tokens_decoder
        end = next((index for index in encode(closing) if index in controls), None)
        if opening is None or opening[0] not in controls or end is None:
            raise ValueError(
                "The chat template does not open and close the assistant's turns with control tokens, so there are no "
                "assistant masks. Put `{% generation %}` and `{% endgeneration %}` around what the assistant writes."
            )
        return cls(prompt, opening, end)

    def mask(self, ids: list[int]) -> list[int]:
        """1 for all that follows a generation prompt, through the end of that turn."""
        mask, position = [0] * len(ids), 0
        while position < len(ids):
            if ids[position : position + len(self.opening)] != self.opening:
                position += 1
                continue
            position += _shared_length(ids[position : position + len(self.generation_prompt)], self.generation_prompt)
            while position < len(ids) and not (mask[position - 1] and ids[position - 1] == self.end):
                mask[position] = 1
                position += 1
        return mask


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
