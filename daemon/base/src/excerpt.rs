//! A copy in memory of some ranges of a sorted table on a disk. It also knows what they lack.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;

/// What a record or a range takes in memory beyond its bytes.
const OVERHEAD_BYTES: usize = 128;

#[derive(Clone)]
pub struct Excerpt<K> {
    known: RangeSet<K>,
    records: BTreeMap<K, Arc<[u8]>>,
}

/// All the records in a range.
pub struct Passage<K> {
    pub keys: Range<K>,
    pub records: Vec<(K, Arc<[u8]>)>,
}

impl<K: Ord + Clone> Passage<K> {
    /// Takes up to `limit` of the `rows`, which are those from the start of `keys` on. It reaches to
    /// the first row that it does not take, or to `end`, which may be past the end of `keys`.
    pub fn read<V, E>(
        keys: Range<K>,
        limit: usize,
        end: K,
        rows: impl Iterator<Item = Result<(K, V), E>>,
        bytes: impl Fn(&V) -> &[u8],
    ) -> Result<Passage<K>, E> {
        let mut records = Vec::new();
        for row in rows {
            let (key, value) = row?;
            if key >= keys.end || records.len() == limit {
                return Ok(Passage { keys: keys.start..key, records });
            }
            records.push((key, bytes(&value).into()));
        }
        Ok(Passage { keys: keys.start..end, records })
    }

    /// About what it adds to an excerpt, apart from keys on the heap.
    pub fn memory_bytes(&self) -> usize {
        self.records.iter().fold(OVERHEAD_BYTES, |sum, (_, it)| sum + it.len() + OVERHEAD_BYTES)
    }
}

impl<K: Ord + Clone> Default for Excerpt<K> {
    fn default() -> Self {
        Excerpt { known: RangeSet::new(), records: BTreeMap::new() }
    }
}

impl<K: Ord + Clone> Excerpt<K> {
    /// Replaces what it had of the passage's range.
    pub fn add(&mut self, Passage { keys, records }: Passage<K>) {
        if !keys.is_empty() {
            self.records.extract_if(keys.clone(), |_, _| true).for_each(drop);
            self.records.extend(records);
            self.known.insert(keys);
        }
    }

    /// Adds what `other` knows of a range.
    pub fn copy_from(&mut self, other: &Excerpt<K>, keys: &Range<K>) {
        for known in other.known.overlapping(keys).filter(|_| !keys.is_empty()) {
            let keys = (&known.start).max(&keys.start).clone()..(&known.end).min(&keys.end).clone();
            let records = other.records.range(keys.clone());
            let records = records.map(|(key, bytes)| (key.clone(), bytes.clone())).collect();
            self.add(Passage { keys, records });
        }
    }

    /// The start of a range, as far as it is known.
    pub fn known_part(&self, keys: &Range<K>) -> Range<K> {
        let end = self.known.get(&keys.start).map_or(&keys.start, |it| (&it.end).min(&keys.end));
        keys.start.clone()..end.clone()
    }

    /// `None` if that is not known.
    pub fn get(&self, key: &K) -> Option<Option<&[u8]>> {
        self.known.contains(key).then(|| self.records.get(key).map(|bytes| &**bytes))
    }

    /// The records of a range that is known.
    pub fn range(&self, keys: Range<K>) -> impl Iterator<Item = (&K, &[u8])> {
        self.records.range(keys).map(|(key, bytes)| (key, &**bytes))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn an_excerpt_and_its_copy_say_only_what_the_table_has(
            table in btree_set(0..40u8, 0..20),
            reads in vec((0..40u8, 1..10u8, 1..4usize), 0..6),
            copied in (0..40u8, 0..20u8),
        ) {
            let mut excerpt = Excerpt::default();
            for (start, length, limit) in reads {
                let rows = table.range(start..).map(|key| Ok::<_, ()>((*key, [*key])));
                let passage = Passage::read(start..start + length, limit, 99, rows, |it| it).unwrap();
                prop_assert!(passage.records.len() == limit || passage.keys.end >= start + length);
                excerpt.add(passage);
                prop_assert!(excerpt.get(&start).is_some());
            }
            let (mut copy, copied) = (Excerpt::default(), copied.0..copied.0 + copied.1);
            copy.copy_from(&excerpt, &copied);
            for key in 0..50 {
                let (found, bytes) = (excerpt.get(&key), [key]);
                prop_assert!(found.is_none_or(|it| it == table.contains(&key).then_some(&bytes[..])));
                prop_assert_eq!(copy.get(&key), found.filter(|_| copied.contains(&key)));
                let known = excerpt.known_part(&(key..60));
                prop_assert_eq!(known.is_empty(), found.is_none());
                prop_assert!(excerpt.range(known.clone()).map(|it| it.0).eq(table.range(known)));
            }
        }
    }
}
