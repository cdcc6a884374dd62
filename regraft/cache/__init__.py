"""The compile cache. It has two kinds of entry, and a build may find either without the other.

`graphs` keeps a module as the rewriting stages leave it, under the digest of its source from
`sources`. Its large constants are left out, and `weights` makes them again from the source's.
`code` keeps the object code of a module's kernels, under the digest of their TIR. `store` holds
the files.
"""
