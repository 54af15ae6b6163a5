//! Byte counts as people read and type them.

use std::fmt;

pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.max(1).ilog2() as usize / 10 {
            0 => write!(formatter, "{} B", self.0),
            power => {
                let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power - 1];
                write!(formatter, "{:.1} {unit}", self.0 as f64 / 1024f64.powi(power as i32))
            }
        }
    }
}

/// `GiB` and `Gi` are powers of 1024 and `GB` of 1000. A bare `G` is 1024, as in Docker and
/// systemd.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let text = text.trim();
    let unit_start = text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len());
    let (number, unit) = (text[..unit_start].trim_end().replace('_', ""), &text[unit_start..]);
    if number.contains(',') {
        return Err("a comma can mark decimals or thousands, so use a point or leave it out");
    }
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err("write a number that is not negative, then a unit");
    }
    if let [b'K' | b'M' | b'G' | b'T', b'b'] | [b'K' | b'M' | b'G' | b'T', b'i', b'b'] =
        unit.as_bytes()
    {
        return Err("a small b after a capital can mean bits, so write B");
    }
    let unit = unit.to_lowercase();
    let power = unit.chars().next().and_then(|prefix| "kmgt".find(prefix));
    let scale = match power.map(|power| (power as u32 + 1, &unit[1..])) {
        Some((power, "" | "i" | "ib")) => 1024u128.pow(power),
        Some((power, "b")) => 1000u128.pow(power),
        None if matches!(unit.as_str(), "" | "b" | "byte" | "bytes") => 1,
        _ => return Err("the unit must be B, or one of K, M, G and T, alone or before B or iB"),
    };
    if scale == 1 && !fraction.is_empty() {
        return Err("a fraction needs a unit");
    }
    let scaled = digits.parse::<u128>().ok().and_then(|digits| digits.checked_mul(scale));
    scaled
        .zip(10u128.checked_pow(fraction.len() as u32))
        .and_then(|(scaled, divisor)| usize::try_from(scaled / divisor).ok())
        .ok_or("it is too large")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [
            ("2GiB", 2 << 30),
            ("2 gb", 2_000_000_000),
            ("1.5G", 3 << 29),
            (" 512mi\n", 512 << 20),
            ("512\u{a0}MB", 512_000_000),
            (".5k", 512),
            ("1_000", 1000),
            ("64 bytes", 64),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn ambiguous_sizes_are_refused() {
        let texts =
            ["", "G", "1,5G", "1,000", "-1G", "2Gb", "1.5", "1e9", "50%", "2 G B", "1.2.3M"];
        for text in texts.into_iter().chain(["99999999999T", "nan", "1 000", "2é"]) {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_shown_in_binary_units() {
        let shown = [0, 1023, 1024, 3 << 29, usize::MAX].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1.0 KiB", "1.5 GiB", "16.0 EiB"]);
    }
}
