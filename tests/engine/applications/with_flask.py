import os

import sqlalchemy as sa
from flask import Flask, current_app
from flask_sqlalchemy import SQLAlchemy

from backfill_dagster import RowBackfill
from tests.engine.applications import FAILING, ROWS
from tests.support.engines import DRIVERS
from tests.support.workers import trap

db = SQLAlchemy()


class User(db.Model):
    __tablename__ = "users"
    id = db.Column(db.Integer, primary_key=True, autoincrement=False)
    name = db.Column(db.String(40))
    slug = db.Column(db.String(40))

    def make_slug(self):
        taken = User.query.filter(User.slug.like(f"{self.name}-%")).count()
        self.slug = f"{self.name}{current_app.config['JOINER']}{taken}"
        db.session.add(Log(text=f"slug of {self.id}"))

    def save(self):
        db.session.add(self)
        db.session.commit()


class Log(db.Model):
    __tablename__ = "logs"
    id = db.Column(db.Integer, primary_key=True)
    text = db.Column(db.String(40))


def create_app(url, **config):
    url = sa.make_url(url)
    app = Flask(__name__)
    url = url.set(drivername=DRIVERS.get(url.drivername, url.drivername))
    options = {"poolclass": sa.NullPool}
    app.config.update(SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_ENGINE_OPTIONS=options, JOINER="-", **config)
    db.init_app(app)
    return app


def prepare(url):
    with create_app(url).app_context():
        db.create_all(None)
        db.session.add_all(User(id=i, name=f"name{i % 3}") for i in range(1, ROWS + 1))
        db.session.commit()


def handle(user):
    user.make_slug()
    db.session.flush()
    trap(user.id)
    if user.id in FAILING:
        raise ValueError("a bad row")
    user.save()


def reference_loop(url):
    app = create_app(url)
    for key in range(1, ROWS + 1):
        with app.app_context():
            try:
                handle(db.session.get(User, key))
                db.session.commit()
            except ValueError:
                db.session.rollback()


class Job(RowBackfill):
    name = "slugs"
    session_factory = db.session

    def app_context(self):
        return create_app(os.environ["APPLICATION_URL"]).app_context()

    def collection(self):
        return sa.select(User)

    def process(self, user):
        handle(user)
