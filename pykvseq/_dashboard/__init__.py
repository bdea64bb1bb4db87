"""`kvseq dashboard`: a page that shows the cache. page/ holds it, as the browser gets it."""
