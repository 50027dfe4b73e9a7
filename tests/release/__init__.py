"""The two promises of the release, 6649a08: its documented programs keep working, and what it stored opens whole.

These tests reach qmtl only as a user does. When one fails, mend qmtl or add a migration, and leave the fixtures alone.
"""
