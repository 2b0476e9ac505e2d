//! Reads the options of `#[job(..)]`.

use crate::literal::{self, duration, duration_in, list, number, variant};
use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use std::time::Duration;
use syn::parse::{ParseStream, Parser};
use syn::{Error, Expr, Ident, LitStr, Path, Result, Token, ext::IdentExt, spanned::Spanned};

const NAMES: &[&str] = &[
    "name",
    "aliases",
    "retired",
    "version",
    "implements",
    "queue",
    "also_queues",
    "priority",
    "retries",
    "backoff",
    "timeout",
    "keep",
    "per_worker",
];

#[derive(Default)]
pub(crate) struct Options {
    /// Each option as it was written.
    pub(crate) given: Vec<Ident>,
    pub(crate) name: Option<LitStr>,
    pub(crate) aliases: Vec<LitStr>,
    pub(crate) retired: Vec<LitStr>,
    pub(crate) implements: Option<Path>,
    /// The options that are simply a field of `Spec`, as `field: value`.
    pub(crate) fields: Vec<TokenStream>,
}

impl Options {
    pub(crate) fn parse(tokens: TokenStream) -> Result<Self> {
        let all = |input: ParseStream<'_>| {
            let mut options = Self::default();
            while !input.is_empty() {
                options.parse_one(input)?;
                if !input.is_empty() {
                    input.parse::<Token![,]>()?;
                }
            }
            Ok(options)
        };
        all.parse2(tokens)
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Ident> {
        self.given.iter().find(|given| *given == name)
    }

    fn parse_one(&mut self, input: ParseStream<'_>) -> Result<()> {
        let option = Ident::parse_any(input).map_err(|error| {
            Error::new(error.span(), "expected an option, such as `queue = \"mail\"`")
        })?;
        let word = option.to_string();
        if !NAMES.contains(&&*word) {
            return Err(unknown(&option));
        }
        if self.find(&word).is_some() {
            return Err(Error::new(option.span(), format!("`{word}` is given twice")));
        }
        self.given.push(option.clone());
        if input.parse::<Option<Token![=]>>()?.is_none() {
            return Err(Error::new(option.span(), format!("`{word}` needs a value: `{word} = …`")));
        }
        match &*word {
            "name" => self.name = Some(literal::name(input)?),
            "aliases" => self.aliases = list(input, literal::name)?,
            "retired" => self.retired = list(input, literal::name)?,
            "implements" => self.implements = Some(input.parse()?),
            _ => {
                let value = field(&word, input)?;
                self.fields.push(quote!(#option: #value));
            }
        }
        Ok(())
    }
}

/// The value of the `Spec` field that has the option's name.
fn field(option: &str, input: ParseStream<'_>) -> Result<TokenStream> {
    let some = |value: TokenStream| quote!(::core::option::Option::Some(#value));
    Ok(match option {
        "queue" => literal::queue(input).map(|queue| quote!(#queue))?,
        "also_queues" => list(input, literal::queue).map(|queues| quote!(&[#(#queues),*]))?,
        "priority" => variant(input, &["critical", "high", "normal", "low"])
            .map(|it| quote!(::jobs::Priority::#it))?,
        "version" => number(input, 1).map(|version| quote!(#version))?,
        "retries" => number(input, 0).map(|retries| quote!(#retries))?,
        "per_worker" => some(number(input, 1).map(|most| most as usize).map(|most| quote!(#most))?),
        "keep" => some(constant(duration(input)?)),
        "timeout" => match input.fork().parse::<LitStr>() {
            Ok(text) if text.value().eq_ignore_ascii_case("none") => {
                input.parse::<LitStr>().map(|_| quote!(::core::option::Option::None))?
            }
            _ => some(constant(nonzero(input, "for no timeout, write \"none\"")?)),
        },
        "backoff" => match input.parse::<Option<LitStr>>()? {
            Some(text) => {
                let delay = constant(duration_in(&text)?);
                quote!(::jobs::internal::Backoff::Fixed(#delay))
            }
            None => {
                let function: Expr = input.parse()?;
                quote_spanned!(function.span()=> ::jobs::internal::Backoff::Custom({ const F: fn(u32) -> ::core::time::Duration = #function; F }))
            }
        },
        _ => unreachable!("every name has a parser"),
    })
}

fn nonzero(input: ParseStream<'_>, advice: &str) -> Result<Duration> {
    let span = input.span();
    let duration = duration(input)?;
    if duration.is_zero() {
        return Err(Error::new(span, format!("this cannot be zero: {advice}")));
    }
    Ok(duration)
}

fn constant(duration: Duration) -> TokenStream {
    let (seconds, nanos) = (duration.as_secs(), duration.subsec_nanos());
    quote!(::core::time::Duration::new(#seconds, #nanos))
}

fn unknown(option: &Ident) -> Error {
    let word = option.to_string();
    let likeness = |name: &str| strsim::jaro_winkler(&word.to_lowercase(), name);
    let contained = NAMES.iter().find(|name| word.contains(**name));
    let nearest = NAMES.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = match nearest.filter(|name| likeness(name) > 0.8).or(contained) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("the options are {}", NAMES.join(", ")),
    };
    Error::new(option.span(), format!("unknown option `{word}`; {hint}"))
}
