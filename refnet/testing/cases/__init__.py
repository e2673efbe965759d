"""The one generator of cases: from an operation's `shapes` to inputs that are hard for it."""
