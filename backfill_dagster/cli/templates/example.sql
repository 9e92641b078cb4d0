CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT NOT NULL, slug TEXT);

WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 20000)
INSERT INTO users (id, name) SELECT n, 'User ' || n FROM numbers;
