//! The values of options, checked where they are written.

use std::time::Duration;
use syn::parse::ParseStream;
use syn::{Error, Ident, LitInt, LitStr, Result, Token, bracketed, ext::IdentExt};

const LONGEST: Duration = Duration::from_hours(24 * 36_525);

pub(crate) fn duration(input: ParseStream<'_>) -> Result<Duration> {
    let expected =
        |error: Error| Error::new(error.span(), "expected a duration in quotes, such as \"30s\"");
    duration_in(&input.parse().map_err(expected)?)
}

pub(crate) fn duration_in(text: &LitStr) -> Result<Duration> {
    match humantime::parse_duration(&text.value()) {
        Ok(duration) if duration > LONGEST => {
            Err(Error::new(text.span(), "the longest duration is 100 years"))
        }
        Ok(duration) => Ok(duration),
        Err(_) => Err(Error::new(
            text.span(),
            "not a duration: write a number and a unit, such as \"500ms\", \"30s\", \"5m\", \"1h 30m\" or \"2d\"",
        )),
    }
}

pub(crate) fn number(input: ParseStream<'_>, least: u32) -> Result<u32> {
    let expected = |span| Error::new(span, format!("expected a whole number, {least} or more"));
    let literal: LitInt = input.parse().map_err(|error| expected(error.span()))?;
    literal
        .base10_parse()
        .ok()
        .filter(|number| *number >= least)
        .ok_or_else(|| expected(literal.span()))
}

/// A stored name: of a job, an argument or a group.
pub(crate) fn name(input: ParseStream<'_>) -> Result<LitStr> {
    let name: LitStr = input.parse()?;
    check_name(&name)?;
    Ok(name)
}

pub(crate) fn check_name(name: &LitStr) -> Result<()> {
    let text = name.value();
    if !(1..=200).contains(&text.len()) || text.chars().any(char::is_control) {
        return Err(Error::new(
            name.span(),
            "a name is 1 to 200 bytes, with no control characters",
        ));
    }
    Ok(())
}

pub(crate) fn queue(input: ParseStream<'_>) -> Result<LitStr> {
    let queue: LitStr = input.parse()?;
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    if !(1..=64).contains(&queue.value().len()) || !queue.value().bytes().all(allowed) {
        return Err(Error::new(
            queue.span(),
            "a queue's name is 1 to 64 ASCII letters, digits, `_`, `-` or `.`",
        ));
    }
    Ok(queue)
}

pub(crate) fn list(
    input: ParseStream<'_>,
    item: fn(ParseStream<'_>) -> Result<LitStr>,
) -> Result<Vec<LitStr>> {
    if !input.peek(syn::token::Bracket) {
        return Err(input.error("expected a list, such as [\"one\", \"two\"]"));
    }
    let items;
    bracketed!(items in input);
    Ok(items.parse_terminated(item, Token![,])?.into_iter().collect())
}

/// One of `words`, with or without quotes, as the name of an enum variant.
pub(crate) fn variant(input: ParseStream<'_>, words: &[&str]) -> Result<Ident> {
    let (word, span) = match input.parse::<Option<LitStr>>()? {
        Some(text) => (text.value(), text.span()),
        None => Ident::parse_any(input).map(|word| (word.to_string(), word.span()))?,
    };
    let word = word.to_lowercase();
    if !words.contains(&&*word) {
        return Err(Error::new(span, format!("expected one of: {}", words.join(", "))));
    }
    Ok(Ident::new(&(word[..1].to_uppercase() + &word[1..]), span))
}
