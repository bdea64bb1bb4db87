"""Near-duplicate prompts: an agent's policy, which opens with the time."""

FIRST = "The current time is 2024-05-15 15:00:00 EST."
LATER = "The current time is 2025-11-03 09:41:27 EST."
LONGER = "The current time is 9:41 on 3 November 2025, a Monday."  # which moves all the tokens after it

# When the KV after one of these edits is reused, the edit and a few tokens around it are still evaluated.
MAX_EVALUATED_AFTER_AN_EDIT = 91


def policy(opening, body):
    return f"# Policy\n\n{opening}\n\n{body}"
