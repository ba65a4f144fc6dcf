"""Analysis of a recording's channels: which are speakers, mixes or copies."""
