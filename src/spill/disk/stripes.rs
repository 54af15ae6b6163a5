//! Deals one range of offsets out among a few files, since a file takes one cached write at a time.

use std::ops::Range;

/// The bytes that go to one file before the next has its turn.
const STRIPE: u64 = 512 << 10;

/// What one system call moves.
pub(super) struct Piece {
    pub(super) file: usize,
    /// In that file.
    pub(super) offset: u64,
    /// From the start of the range.
    pub(super) start: usize,
    pub(super) bytes: usize,
}

/// The piece of `range` with this number, if it has so many.
pub(super) fn piece(range: &Range<u64>, number: usize, files: usize) -> Option<Piece> {
    let (stripe, files) = (range.start / STRIPE + number as u64, files as u64);
    let (from, to) = ((stripe * STRIPE).max(range.start), ((stripe + 1) * STRIPE).min(range.end));
    (from < to).then(|| Piece {
        file: (stripe % files) as usize,
        offset: stripe / files * STRIPE + from % STRIPE,
        start: (from - range.start) as usize,
        bytes: (to - from) as usize,
    })
}

pub(super) fn is_worth_sharing(bytes: usize) -> bool {
    bytes as u64 > STRIPE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_of_adjacent_ranges_cover_them_and_fill_each_file_in_order() {
        for files in 1..=4 {
            let (mut ends, mut start) = (vec![0; files], 0);
            for length in [1, STRIPE - 1, STRIPE, 5, 7 * STRIPE + 3, STRIPE] {
                let (range, mut covered) = (start..start + length, 0);
                for it in (0..).map_while(|number| piece(&range, number, files)) {
                    assert_eq!((it.start, it.offset), (covered, ends[it.file]));
                    covered += it.bytes;
                    ends[it.file] += it.bytes as u64;
                }
                assert_eq!(covered as u64, length);
                start = range.end;
            }
        }
    }
}
