//! A node's attributes, which files hold as text in the spellings of Python 2 and 3, C++, Scala and R.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value as Json;

use crate::graph::DType;
use crate::import::limits;
use crate::{Error, Result};

/// MXNet holds sizes in 32 bits. Keeping to that lets lowerings multiply two of them without overflow.
const LARGEST_SIZE: i64 = i32::MAX as i64;

/// Keys with their values; a later one overrides an earlier one.
#[derive(Default)]
pub struct Attributes(Vec<(Box<str>, Box<str>)>);

impl Attributes {
    pub fn entries(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries().any(|(other, _)| other == key)
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.0.push((key.into(), value.into()));
    }

    pub fn remove(&mut self, key: &str) {
        self.0.retain(|(other, _)| **other != *key);
    }

    /// The value as written, unless it is absent or `None`.
    pub fn text(&self, key: &str) -> Option<&str> {
        let (_, value) = self.0.iter().rfind(|(other, _)| **other == *key)?;
        Some(value.trim()).filter(|&value| value != "None")
    }

    pub fn optional<T: Parse>(&self, key: &str) -> Result<Option<T>> {
        let Some(text) = self.text(key) else { return Ok(None) };
        match T::parse(text) {
            Some(value) => Ok(Some(value)),
            None => Err(self.invalid(key, format_args!("expected {}", T::expected()))),
        }
    }

    #[inline(never)]
    pub fn get<T: Parse>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    /// An attribute that may be written as `None`, and is `default` when it is absent.
    pub fn nullable<T: Parse>(&self, key: &str, default: T) -> Result<Option<T>> {
        if self.has(key) { self.optional(key) } else { Ok(Some(default)) }
    }

    #[inline(never)]
    pub fn required<T: Parse>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| missing(key))
    }

    /// A tuple, which is empty if the attribute is absent.
    #[inline(never)]
    pub fn list<T: Parse>(&self, key: &str) -> Result<Vec<T>> {
        self.get(key, Vec::new())
    }

    /// A flag that is off unless it is given.
    pub fn flag(&self, key: &str) -> Result<bool> {
        self.get(key, false)
    }

    /// A size of at least 1, which is required if it has no default.
    pub fn positive(&self, key: &str, default: Option<usize>) -> Result<usize> {
        match self.optional(key)?.or(default) {
            Some(0) => Err(self.invalid(key, "expected at least 1")),
            size => size.ok_or_else(|| missing(key)),
        }
    }

    /// One of the given words, the first by default.
    pub fn choice(&self, key: &str, words: &[&'static str]) -> Result<&'static str> {
        let Some(text) = self.text(key) else { return Ok(words[0]) };
        let word = words.iter().copied().find(|&word| word == text);
        word.ok_or_else(|| {
            error!(Unsupported, "attribute {key} = {text:?} is not supported: expected one of {}", words.join(", "))
        })
    }

    /// One of the given words, with no default.
    pub fn required_choice(&self, key: &str, words: &[&'static str]) -> Result<&'static str> {
        self.text(key).ok_or_else(|| missing(key))?;
        self.choice(key, words)
    }

    /// The error for a value that cannot be right.
    pub fn invalid(&self, key: &str, reason: impl fmt::Display) -> Error {
        error!(InvalidModel, "attribute {key} = {:?} is invalid: {reason}", self.text(key).unwrap_or("None"))
    }
}

fn missing(key: &str) -> Error {
    error!(InvalidModel, "the required attribute {key} is missing")
}

/// A type that an attribute can have.
pub trait Parse: Sized {
    fn parse(text: &str) -> Option<Self>;
    fn expected() -> String;
}

impl Parse for f64 {
    fn parse(text: &str) -> Option<Self> {
        let number = text.parse().or_else(|_| text.trim_end_matches(['L', 'l', 'f', 'F']).parse());
        number.ok().or_else(|| bool::parse(text).map(Self::from))
    }

    fn expected() -> String {
        "a number".into()
    }
}

impl Parse for i64 {
    /// Saturates far beyond any tensor's size, so that sums of a few cannot overflow.
    fn parse(text: &str) -> Option<Self> {
        let whole = f64::parse(text).filter(|number| number.fract() == 0.0)?;
        Some((whole as Self).clamp(-1 << 53, 1 << 53))
    }

    fn expected() -> String {
        "an integer".into()
    }
}

impl Parse for usize {
    fn parse(text: &str) -> Option<Self> {
        i64::parse(text).filter(|size| (0..=LARGEST_SIZE).contains(size)).map(|size| size as Self)
    }

    fn expected() -> String {
        format!("an integer from 0 to {LARGEST_SIZE}")
    }
}

impl Parse for bool {
    fn parse(text: &str) -> Option<Self> {
        let is_true = text.eq_ignore_ascii_case("true") || text == "1";
        let is_false = text.eq_ignore_ascii_case("false") || text == "0";
        (is_true || is_false).then_some(is_true)
    }

    fn expected() -> String {
        "True or False".into()
    }
}

impl Parse for DType {
    fn parse(text: &str) -> Option<Self> {
        Self::from_name(text).or_else(|| Self::from_flag(text.parse().ok()?))
    }

    fn expected() -> String {
        format!("one of {}", Self::ALL.map(Self::name).join(", "))
    }
}

impl<T: Parse> Parse for Option<T> {
    fn parse(text: &str) -> Option<Self> {
        if text == "None" { Some(None) } else { T::parse(text).map(Some) }
    }

    fn expected() -> String {
        format!("{} or None", T::expected())
    }
}

impl<T: Parse> Parse for Vec<T> {
    /// A bare value is a tuple of one, and nested tuples are flattened.
    fn parse(text: &str) -> Option<Self> {
        let count = |brackets: [char; 2]| text.matches(brackets).count();
        if count(['(', '[']) != count([')', ']']) || text.matches(',').count() > limits::SOURCE_NODES {
            return None;
        }
        let items = text.split([',', '(', ')', '[', ']']).map(str::trim).filter(|item| !item.is_empty());
        items.map(T::parse).collect()
    }

    fn expected() -> String {
        format!("a tuple, each item {}", T::expected())
    }
}

impl FromIterator<Self> for Attributes {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().flat_map(|part| part.0).collect())
    }
}

impl<'de> Deserialize<'de> for Attributes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Attributes {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of attributes")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<Box<str>, Json>()? {
            // Files edited by scripts hold plain JSON values where MXNet writes text.
            let text = match value {
                Json::String(text) => text,
                other => other.to_string().replace("null", "None"),
            };
            self.0.push((key, text.into()));
        }
        Ok(self)
    }
}
