//! Resource quantities such as `100m`, `1.5Gi` and `2e3`, held exactly.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const NANO: i128 = 1_000_000_000;
const MILLI: i128 = 1_000_000;
/// From 10⁻⁹ upwards, a factor of 1000 apart.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
/// From 1024¹ upwards.
const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// An amount of a resource. It compares by value, and remembers its notation only for printing.
///
/// Like Kubernetes, it rounds anything finer than 10⁻⁹ away from zero. Amounts beyond 10²⁹ saturate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Notation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

/// Text that is not a quantity.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity: expected a number and an optional suffix, such as 2, 100m, 1.5G, 512Mi or 1e3")]
pub struct QuantityError(String);

impl Quantity {
    /// A whole amount that prints with decimal suffixes (`1k`).
    pub const fn decimal(value: i64) -> Self {
        Self { nanos: value as i128 * NANO, notation: Notation::Decimal }
    }

    /// A whole amount that prints with binary suffixes (`1Ki`).
    pub const fn binary(value: i64) -> Self {
        Self { nanos: value as i128 * NANO, notation: Notation::Binary }
    }

    /// An amount in thousandths, which prints with decimal suffixes (`100m`).
    pub const fn from_milli(milli: i64) -> Self {
        Self { nanos: milli as i128 * MILLI, notation: Notation::Decimal }
    }

    /// Reads a quantity in any of Kubernetes' three notations.
    pub fn parse(text: &str) -> Result<Self, QuantityError> {
        parse(text).ok_or_else(|| QuantityError(text.to_owned()))
    }

    /// The amount in whole units, rounded away from zero and saturating.
    pub fn value(self) -> i64 {
        self.in_units_of(NANO)
    }

    /// The amount in thousandths, rounded away from zero and saturating.
    pub fn milli(self) -> i64 {
        self.in_units_of(MILLI)
    }

    /// Whether the amount is zero.
    pub fn is_zero(self) -> bool {
        self.nanos == 0
    }

    /// The exact sum, in this quantity's notation unless it is zero (as `Quantity.Add` does).
    #[must_use]
    pub fn saturating_add(self, other: Self) -> Self {
        let notation = if self.is_zero() { other.notation } else { self.notation };
        Self { nanos: self.nanos.saturating_add(other.nanos), notation }
    }

    /// The exact difference, in this quantity's notation unless it is zero.
    #[must_use]
    pub fn saturating_sub(self, other: Self) -> Self {
        self.saturating_add(Self { nanos: other.nanos.saturating_neg(), ..other })
    }

    /// The amount rounded away from zero to thousandths, as the API server stores resources.
    #[must_use]
    pub fn rounded_to_milli(self) -> Self {
        Self { nanos: divide_away_from_zero(self.nanos, MILLI).saturating_mul(MILLI), ..self }
    }

    fn in_units_of(self, unit: i128) -> i64 {
        let units = divide_away_from_zero(self.nanos, unit);
        i64::try_from(units).unwrap_or(if units < 0 { i64::MIN } else { i64::MAX })
    }
}

fn divide_away_from_zero(amount: i128, unit: i128) -> i128 {
    amount / unit + (amount % unit).signum()
}

fn parse(text: &str) -> Option<Quantity> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (whole, rest) = split_digits(unsigned);
    let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }

    // Decimal digits, least significant first, so that input of any length stays exact.
    let mut digits: Vec<u32> = whole.bytes().chain(fraction.bytes()).rev().map(|b| u32::from(b - b'0')).collect();
    let (notation, exponent) = if let Some(index) = DECIMAL_SUFFIXES.iter().position(|s| *s == suffix) {
        (Notation::Decimal, 3 * i64::try_from(index).ok()? - 9)
    } else if let Some(index) = BINARY_SUFFIXES.iter().position(|s| *s == suffix) {
        (0..=index).for_each(|_| multiply_by_1024(&mut digits));
        (Notation::Binary, 0)
    } else {
        (Notation::Exponent, suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into())
    };

    let mut nanos = shift(&digits, exponent + 9 - i64::try_from(fraction.len()).ok()?);
    if notation == Notation::Binary {
        nanos = nanos.min(i128::from(i64::MAX) * NANO);
    }
    Some(Quantity { nanos: if text.starts_with('-') { -nanos } else { nanos }, notation })
}

/// Splits `text` after its leading ASCII digits.
pub(crate) fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

fn multiply_by_1024(digits: &mut Vec<u32>) {
    digits.extend([0; 4]);
    let mut carry = 0;
    for digit in digits {
        carry += *digit * 1024;
        *digit = carry % 10;
        carry /= 10;
    }
}

/// `digits` times ten to the power of `places`, rounded up and saturating.
fn shift(digits: &[u32], places: i64) -> i128 {
    let dropped = usize::try_from(-places).unwrap_or(0).min(digits.len());
    let (dropped, kept) = digits.split_at(dropped);
    let factor = 10_i128.saturating_pow(u32::try_from(places.clamp(0, 40)).unwrap_or(0));
    let kept = kept.iter().rev().fold(0_i128, |sum, digit| sum.saturating_mul(10).saturating_add((*digit).into()));
    kept.saturating_mul(factor).saturating_add(dropped.iter().any(|digit| *digit != 0).into())
}

/// Divides `amount` by `base` while that is exact, at most `limit` times, and says how often.
fn factor_out(mut amount: i128, base: i128, limit: usize) -> (i128, usize) {
    let mut times = 0;
    while times < limit && amount % base == 0 {
        amount /= base;
        times += 1;
    }
    (amount, times)
}

/// Kubernetes' canonical form: no fraction, and the largest suffix that loses nothing.
impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_zero() {
            return f.write_str("0");
        }
        let whole = self.nanos / NANO;
        if self.notation == Notation::Binary && self.nanos % NANO == 0 && whole.abs() >= 1024 {
            let (amount, times) = factor_out(whole, 1024, BINARY_SUFFIXES.len());
            return write!(f, "{amount}{}", times.checked_sub(1).map_or("", |index| BINARY_SUFFIXES[index]));
        }
        if self.notation == Notation::Exponent {
            return match factor_out(self.nanos, 1000, usize::MAX) {
                (amount, 3) => write!(f, "{amount}"),
                (amount, times) => write!(f, "{amount}e{}", 3 * times.cast_signed() - 9),
            };
        }
        let (amount, times) = factor_out(self.nanos, 1000, DECIMAL_SUFFIXES.len() - 1);
        write!(f, "{amount}{}", DECIMAL_SUFFIXES[times])
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text)
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

impl Hash for Quantity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.nanos.hash(state);
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Takes a string or a bare number, as Kubernetes does.
impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => Self::parse(text.trim()),
            other => Self::parse(&other.to_string()),
        }
        .map_err(de::Error::custom)
    }
}
