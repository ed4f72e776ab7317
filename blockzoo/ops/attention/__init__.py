"""The ways to compute attention. Each takes (query, key, value, queries, keys), with the scale folded into the query.

Shapes: b batch, h key-value heads, g query heads for each of those, q queries, k keys, d and e features.
The query is [b, h, g, q, d], the key [b, h, k, d], the value [b, h, k, e], and the result [b, h, g, q, e].
"""
