//! Refuses options that contradict each other or the function.

use crate::literal::check_name;
use crate::model::Model;
use crate::options::Options;
use std::collections::HashSet;
use syn::{Error, LitStr, Result, ext::IdentExt};

pub(crate) fn check(model: &Model<'_>, options: Options) -> Result<Options> {
    if let Some(implements) = options.find("implements") {
        if let Some(other) = options.given.iter().find(|option| *option != implements) {
            let message =
                format!("`{other}` belongs on the declaration, where producers see it too");
            return Err(Error::new(other.span(), message));
        }
        if model.function.body.is_none() {
            return Err(Error::new(implements.span(), "`implements` needs a function with a body"));
        }
        if let Some(owned) = model.owned().find(|owned| owned.annotated) {
            return Err(Error::new(owned.field.span(), "`#[arg]` belongs on the declaration"));
        }
    }
    let name = stored_name(model, &options);
    distinct("job", std::iter::once(&name).chain(&options.aliases))?;
    distinct("argument", model.owned().flat_map(|owned| &owned.names).chain(&options.retired))?;
    Ok(options)
}

pub(crate) fn stored_name(model: &Model<'_>, options: &Options) -> LitStr {
    let ident = &model.function.sig.ident;
    options.name.clone().unwrap_or_else(|| LitStr::new(&ident.unraw().to_string(), ident.span()))
}

fn distinct<'a>(what: &str, names: impl Iterator<Item = &'a LitStr>) -> Result<()> {
    let mut seen = HashSet::new();
    for name in names {
        check_name(name)?;
        if !seen.insert(name.value()) {
            return Err(Error::new(
                name.span(),
                format!("the {what} name `{}` is used twice", name.value()),
            ));
        }
    }
    Ok(())
}
