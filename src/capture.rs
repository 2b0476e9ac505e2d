//! Keeps what a handler logs with its job.

use crate::Context;
use jobs_core::internal::opening_span;
use std::fmt::{self, Write};
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::filter::{LevelFilter, filter_fn};
use tracing_subscriber::layer::{self, Layer};
use tracing_subscriber::registry::LookupSpan;

/// A `tracing` layer that keeps the last 8 KiB of what each job logs at `info` or above, for `show` and the
/// dashboard. [`main!`](crate::main) adds it by itself.
///
/// ```
/// use tracing_subscriber::prelude::*;
///
/// tracing_subscriber::registry().with(tracing_subscriber::fmt::layer()).with(jobs::log_capture()).init();
/// ```
pub fn log_capture<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    // What the worker says of a job is on its record already.
    let is_wanted = |it: &Metadata<'_>| {
        *it.level() <= Level::INFO && it.is_span() == it.target().starts_with("jobs_core::")
    };
    Capture.with_filter(filter_fn(is_wanted).with_max_level_hint(LevelFilter::INFO))
}

struct Capture;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Capture {
    fn on_new_span(&self, _: &Attributes<'_>, id: &Id, spans: layer::Context<'_, S>) {
        if let Some((job, span)) = opening_span().zip(spans.span(id)) {
            span.extensions_mut().insert(job);
        }
    }

    fn on_event(&self, event: &Event<'_>, spans: layer::Context<'_, S>) {
        let mut scope = spans.event_scope(event).into_iter().flatten();
        let Some(job) = scope.find_map(|span| span.extensions().get::<Context>().cloned()) else {
            return;
        };
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            // A `Debug` that fails leaves what it has written.
            _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name if name.starts_with("log.") => Ok(()),
                name => write!(line, " {name}={value:?}"),
            };
        });
        job.log(event.metadata().level().as_str(), line.trim_start());
    }
}
