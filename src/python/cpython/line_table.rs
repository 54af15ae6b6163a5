//! Decodes `co_linetable` in one pass. `PyCode_Addr2Line` starts from the top for each position.

/// The line number of each code unit, or zero where the compiler gave it none.
pub(super) fn decode(table: &[u8], first_line: i32) -> Box<[u32]> {
    let (mut numbers, mut line) = (Vec::new(), i64::from(first_line));
    // Only the first byte of an entry sets bit 7. It holds the entry's form and its length.
    for entry in table.chunk_by(|_, next| next & 128 == 0) {
        let (form, units) = (entry[0] >> 3 & 15, usize::from(entry[0] & 7) + 1);
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        let number = if form == 15 { 0 } else { u32::try_from(line).unwrap_or(0) };
        numbers.extend(std::iter::repeat_n(number, units));
    }
    numbers.into()
}

/// Groups of six bits, lowest first, of which all but the last set bit 6. Bit 0 is the sign.
fn signed_varint(bytes: &[u8]) -> i64 {
    let groups = bytes.split_inclusive(|byte| byte & 64 == 0).next().unwrap_or_default();
    let value = groups.iter().take(6).rfold(0, |n, byte| n << 6 | i64::from(byte & 63));
    if value & 1 == 0 { value >> 1 } else { -(value >> 1) }
}
