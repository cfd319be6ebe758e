"""Draw from two sources by weight, repeating the small one for as long as the large one lasts."""

from collections import Counter

import shardflow as sf

web = sf.IterableWrapper([{"source": "web", "id": n} for n in range(8000)])
books = sf.IterableWrapper([{"source": "books", "id": n} for n in range(100)])

mixed = sf.mix([web.shuffle(), books.shuffle().cycle()], weights=[0.8, 0.2], stop="first")

counts = Counter(record["source"] for record in mixed)
print({source: f"{count / counts.total():.1f}" for source, count in counts.most_common()})
