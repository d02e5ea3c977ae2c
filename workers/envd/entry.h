/* All that a listing says about one file. */
#pragma once

#include "fields.h"

/* Does not follow a link. `name` is relative to the open `folder`, and `path` names the same file.
 * Unless `detailed`, the fields that take further look-ups are empty. Returns an error number, or 0. */
int put_entry(int folder, const char *name, const char *path, bool detailed, struct buffer *reply);
