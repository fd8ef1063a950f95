//! Numbered pages with a total, out of the engine's cursors.

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::refusal::{Refusal, Result};

const MAX_SIZE: usize = 200;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Wanted {
    page: Option<usize>,
    page_size: Option<usize>,
}

/// It is shown every item, and keeps those of one page.
pub(super) struct Pager {
    page: usize,
    size: usize,
    total: usize,
    items: Vec<Value>,
}

impl Pager {
    pub(super) fn new(Wanted { page, page_size }: Wanted) -> Result<Self> {
        match (page.unwrap_or(1), page_size.unwrap_or(20)) {
            (page @ 1.., size @ 1..=MAX_SIZE) => Ok(Self { page, size, total: 0, items: Vec::new() }),
            _ => Err(Refusal::invalid(format!("page counts from 1, and pageSize is from 1 to {MAX_SIZE}"))),
        }
    }

    pub(super) fn count(&mut self, describe: impl FnOnce() -> Value) {
        self.items.extend((self.total / self.size + 1 == self.page).then(describe));
        self.total += 1;
    }

    pub(super) fn finish(self) -> Json<Value> {
        let pages = self.total.div_ceil(self.size);
        let pagination = json!({
            "page": self.page, "pageSize": self.size, "totalItems": self.total, "totalPages": pages,
            "hasNextPage": self.page < pages,
        });
        Json(json!({ "items": self.items, "pagination": pagination }))
    }
}
