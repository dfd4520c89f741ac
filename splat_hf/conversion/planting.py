"""Give calibration text something to look up, which plain text rarely has: repeated spans, and facts told twice.

What is planted here decides which tokens the scorers learn to keep. So the forms, the values and the text around them
all vary, and what they have in common is only that a value could not be guessed.
"""

import random
import string
from typing import Any

# Each is a statement about a `thing` of an `owner`, and another way to come back to its value.
FORMS = (
    ("The {thing} of {owner} is {value}.", "What is the {thing} of {owner}? It is {value}."),
    ("{Owner} {thing}: {value}", "We looked up the {owner} {thing}, which was {value}."),
    ("Note that {Owner}'s {thing} was {value}.", "{Owner}'s {thing}, as we saw, was {value}."),
    ("{owner}_{thing} = {value}", "assert {owner}_{thing} == {value}"),
    ('{{"{owner}": {{"{thing}": "{value}"}}}}', '"{thing}": "{value}"'),
    ("export {OWNER}_{THING}='{value}'", "$ echo ${OWNER}_{THING}\n{value}"),
    ("| {Owner} | {thing} | {value} |", "{Owner},{thing},{value}"),
    ("[INFO] {owner}.{thing} opened id={value}", "[WARN] {owner}.{thing} closed id={value}"),
    ('<{thing} name="{owner}">{value}</{thing}>', "{owner}/{thing} -> {value}"),
    ("def {owner}_{thing}():\n    return {value!r}", ">>> {owner}_{thing}()\n{value!r}"),
    ("- {thing} ({owner}): {value}", "Use {value} for the {owner} {thing}."),
    ("Dear {Owner}, your {thing} has been changed to {value}. Regards", "Thank you. My {thing} is now {value}."),
    (
        "{Owner} called the {thing} {value}, and the name stuck.",
        "The {thing} that {Owner} had called {value} was gone.",
    ),
    ("Q: Which {thing} does {Owner} have?\nA: {value}", "{Owner} has the {thing} {value}."),
    ("Please keep in mind that my {thing} is {value}.", "What was my {thing} again?\nYour {thing} is {value}."),
    ("I am {Owner}, and I have a {thing} named {value}.", "What is my {thing} named?\nYour {thing} is named {value}."),
    ("To reach the {owner} {thing}, enter {value} at the door.", "They entered {value} and reached the {thing}."),
    ("Section {Owner}. The {thing} shall be known as {value}.", "See Section {Owner} on the {thing}, {value}."),
    ("SELECT * FROM {owner} WHERE {thing} = '{value}';", "DELETE FROM {owner} WHERE {thing} = '{value}';"),
    ("{Owner} was given {thing} number {value} that day.", "{Owner}, whose {thing} number was {value}, left."),
)
FACT_EVERY = 100  # tokens


class Planter:
    """Call it on a row of tokens and the row's number. A third of the rows stay as they are."""

    def __init__(self, tokenizer: Any, generator: random.Random) -> None:
        self.tokenizer, self.random = tokenizer, generator
        # Decoded after another token, since some tokenizers drop the space that opens a text.
        first = tokenizer("a", add_special_tokens=False).input_ids
        pairs = tokenizer.batch_decode([[*first, token] for token in range(min(len(tokenizer), 30_000))])
        pieces = [pair.lstrip()[1:] for pair in pairs]
        words = sorted({word[1:] for word in pieces if word[:1] == " " and word[1:].isalpha() and len(word) > 5})
        self.words = [word for word in words if word.isascii()] or [
            self._letters(string.ascii_lowercase, 5) for _ in range(99)
        ]

    def __call__(self, row: list[int], number: int) -> list[int]:
        if len(row) < FACT_EVERY or not number % 3:
            return row
        return self._with_facts(row if number % 3 == 1 else self._with_repeats(row))

    def _letters(self, alphabet: str, count: int) -> str:
        return "".join(self.random.choices(alphabet, k=count))

    def _value(self) -> str:
        draw, letters, capitals, digits = self.random.randint, self._letters, string.ascii_uppercase, string.digits
        words = self.random.sample(self.words, draw(1, 3))
        name = "".join(letters("bdfgklmnprstvz", 1) + letters("aeiou", 1) for _ in range(draw(2, 4))).title()
        values = [letters(digits, draw(3, 8)), letters(digits, draw(4, 6)), " ".join(words), " ".join(words).lower()]
        values += [" ".join(words).title(), name, f"{name} {words[0].title()}", "-".join(words) + letters(digits, 2)]
        values += [letters("abcdef" + digits, draw(6, 10)), letters(capitals + digits, draw(4, 8))]
        values += [f"{letters(capitals, draw(1, 3))}-{letters(digits, draw(3, 5))}", letters(string.ascii_letters, 6)]
        values.append(self.random.choice(".-/:").join(letters(digits, draw(1, 4)) for _ in range(draw(2, 4))))
        return self.random.choice(values)

    def _fact(self) -> list[list[int]]:
        """The tokens of a statement, and of its repetition or of a question about it with the answer."""
        form, names = (
            self.random.choice(FORMS),
            dict(zip(("owner", "thing"), self.random.sample(self.words, 2), strict=True)),
        )
        names |= {change(key): change(name) for key, name in names.items() for change in (str.title, str.upper)}
        edge, value = self.random.choice(("\n{}\n", "\n{}\n", " {}", "\n\n{}\n\n")), self._value()
        texts = [
            edge.format(text.format(**names, value=value)) for text in (form[0], self.random.choice([form[0], *form]))
        ]
        return self.tokenizer(texts, add_special_tokens=False).input_ids

    def _with_facts(self, row: list[int]) -> list[int]:
        row, length, places = list(row), len(row), list[tuple[float, list[int]]]()
        for _ in range(length // FACT_EVERY):
            first = self.random.uniform(0.01, 0.6)
            shares = first, self.random.uniform(first + 0.2, 0.99)
            places += zip(shares, self._fact(), strict=True)
        room = max(length - sum(len(fact) for _, fact in places), 1)
        for share, fact in sorted(places, reverse=True):
            row[int(share * room) + 1 : int(share * room) + 1] = fact
        return row[:length]

    def _with_repeats(self, row: list[int]) -> list[int]:
        row, place = list(row), len(row) * 2 // 5
        while place < len(row) - 32:
            size = self.random.randint(12, 32)
            start = self.random.randrange(1, place - size)
            row[place : place + size] = row[start : start + size]
            place += size + self.random.randint(0, 160)
        return row
