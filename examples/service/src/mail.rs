//! Mail to customers.

use crate::db::Db;
use async_trait::async_trait;
use jobs::{Context, job};
use std::time::Duration;

#[async_trait]
pub trait Mailer: Send + Sync {
    /// A job can run twice, so a mail with an `id` that has been sent must not be sent again.
    async fn send(&self, id: &jobs::JobId, to: &str, text: &str) -> anyhow::Result<()>;
}

/// Logs each mail instead of sending it.
pub struct LogMailer;

#[async_trait]
impl Mailer for LogMailer {
    async fn send(&self, _: &jobs::JobId, to: &str, text: &str) -> anyhow::Result<()> {
        tracing::info!(to, text, "mail");
        Ok(())
    }
}

#[job(queue = "mail", timeout = "30s")]
pub async fn welcome(
    db: &Db,
    mailer: &dyn Mailer,
    ctx: &Context,
    customer: usize,
) -> anyhow::Result<()> {
    let email = db.customer(customer).ok_or_else(|| jobs::permanent("no such customer"))?.email;
    mailer.send(ctx.id(), &email, "Welcome!").await?;
    ctx.then(nudge(customer).delay(Duration::from_hours(72)));
    Ok(())
}

/// For a customer who has bought nothing yet.
#[job(queue = "mail", timeout = "30s", priority = low)]
pub async fn nudge(
    db: &Db,
    mailer: &dyn Mailer,
    ctx: &Context,
    customer: usize,
) -> anyhow::Result<()> {
    match db.customer(customer).filter(|_| db.spent_by(customer) == 0) {
        Some(idle) => mailer.send(ctx.id(), &idle.email, "Here is 10% off your first order.").await,
        None => Ok(()),
    }
}
