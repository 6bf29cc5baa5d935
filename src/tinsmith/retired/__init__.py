"""Released names that Tinsmith itself no longer uses, kept working for users' programs on top of what replaced them.

They are reached only through `tinsmith.aliases`. Nothing else imports this package, and nothing new belongs in it.
"""
