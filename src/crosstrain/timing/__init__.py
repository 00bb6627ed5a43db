"""Decide speed questions: contenders take turns in short rounds, over several launches."""
