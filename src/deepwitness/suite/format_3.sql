-- From format 2 to 3. Both tables hold named arrays. `layout` lists [name, NumPy type, shape] for
-- each, as JSON, and `content` holds their bytes in that order, each array in C order.

-- The model's other inputs. A test has those of its seed. A model of one input has no rows here.
CREATE TABLE contexts (
    id      INTEGER PRIMARY KEY REFERENCES cases,  -- a seed
    layout  TEXT NOT NULL,
    content BLOB NOT NULL
);

-- What the original model returned for a case, as far as that is stored.
CREATE TABLE outputs (
    id      INTEGER PRIMARY KEY REFERENCES cases,
    layout  TEXT NOT NULL,
    content BLOB NOT NULL
);

PRAGMA user_version = 3;
